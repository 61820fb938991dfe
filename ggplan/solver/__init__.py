"""Which placement is fastest, and what to change when none fits. No I/O."""
