"""What `ops` is built from, and the array functions that only the package itself needs."""
