"""Fine-tuning on labelled requests, with the prompts, the packed pass and the network that serving uses."""
