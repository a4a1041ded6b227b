"""The stage `serve`: whole steps of a real vLLM engine, with and without the plugin."""
