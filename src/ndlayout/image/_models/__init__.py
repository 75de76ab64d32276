"""What the processors of transformers make of pictures."""
