"""What a client asks for: the call, its columns, its options and its series."""
