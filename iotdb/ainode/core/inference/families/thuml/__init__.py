"""The causal transformer that THUML's models share. It is no family itself."""
