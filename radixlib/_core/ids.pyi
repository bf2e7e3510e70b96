from typing import final

import numpy as np
from numpy.typing import NDArray

from radixlib._types import Tokens

MAX_PROMPT_LENGTH: int

@final
class Ids: ...

def token_array(tokens: Tokens, name: str = "tokens") -> NDArray[np.uint32]: ...
