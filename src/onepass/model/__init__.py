"""The Qwen3.5 network, written once over the packed pass. Modules keep the checkpoints' names."""
