"""`attach`: the methods of a `llama_cpp.Llama`, served by bytegate."""
