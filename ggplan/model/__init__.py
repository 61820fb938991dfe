"""What the file says: headers, shards, and where models come from."""
