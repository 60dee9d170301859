"""Plain data and pure logic: nothing here imports torch or triton."""
