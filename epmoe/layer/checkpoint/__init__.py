"""Reading a layer from a safetensors checkpoint: files, model families, weight layouts."""
