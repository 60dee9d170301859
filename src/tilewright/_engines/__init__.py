"""`tilewright moe` tunes the expert kernel of a serving engine, vLLM or SGLang."""
