"""Adapters for other libraries. Each is optional, and imported only on demand."""
