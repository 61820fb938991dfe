"""What llama.cpp will allocate for a placement. No I/O."""
