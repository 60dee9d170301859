"""The core is plain data and pure logic: nothing here imports torch or triton."""
