"""The cache: its speed beside SGLang's and vLLM's, and what each eviction policy hits."""
