"""From a validated request to tokens: the wording, the tokenizer, and the plan of what to run and read."""
