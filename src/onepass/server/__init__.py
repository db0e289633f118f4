"""The HTTP server. None of it imports PyTorch, so it listens while the model loads.

A POST flows through: app (route) -> access -> admission -> bodies (bytes to JSON) -> dialects (JSON to the Python
API's requests) -> inference (plan, run, respond). `process` starts it all, and `service` holds the model's health.
"""
