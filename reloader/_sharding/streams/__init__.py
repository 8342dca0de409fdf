"""Any other stream: dealing out its batches, and bringing it back to where it stood."""
