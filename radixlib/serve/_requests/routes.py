"""The routes that are passed on: all of vLLM's, SGLang's and llama.cpp's that only run the model or its tokenizer."""

import re

HAND_OVER_PATHS = frozenset(["/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages", "/generate"])
# Their answers are tokens, in a dialect that `AnswerWatcher` knows.
GENERATING_PATHS = HAND_OVER_PATHS | {
    *("/chat/completions", "/completions", "/completion", "/responses", "/infill"),
    "/inference/v1/generate",
}
# The router is given their prompts.
PROMPT_PATHS = GENERATING_PATHS | {
    *("/v1/embeddings", "/embeddings", "/embedding", "/encode"),
    *("/classify", "/v1/classify", "/pooling"),
}
# Their bodies are forms with a file.
FORM_PATHS = frozenset(["/v1/audio/transcriptions", "/v1/audio/translations", "/audio/transcriptions"])
# They run the model too, on input of other shapes.
MODEL_PATHS = (
    PROMPT_PATHS
    | FORM_PATHS
    | {
        *("/rerank", "/v1/rerank", "/v2/rerank", "/reranking", "/v1/reranking"),
        *("/score", "/v1/score", "/generative_scoring", "/v1/decisions", "/v1/systemone"),
        *("/v2/embed", "/cohere/v2/chat", "/v1/chat/completions/batch", "/invocations"),
    }
)
# These cost a worker next to nothing.
PATHS = MODEL_PATHS | {
    *("/tokenize", "/v1/tokenize", "/detokenize", "/v1/detokenize", "/v1/messages/count_tokens"),
    *("/apply-template", "/parse_function_call", "/separate_reasoning", "/cohere/v2/chat/render"),
    *(f"/v1/{route}/render" for route in ("chat/completions", "completions", "messages", "responses")),
    *(f"/v1/{route}/derender" for route in ("chat/completions", "completions")),
}
STORED_RESPONSE_PATH = re.compile(r"/v1/responses/([\w-]+)(/cancel|/input_items)?", re.ASCII)


def is_forwarded(method: str, path: str) -> bool:
    if path in PATHS:
        return method == "POST"
    return method in ("GET", "POST", "DELETE") and STORED_RESPONSE_PATH.fullmatch(path) is not None
