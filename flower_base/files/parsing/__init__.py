"""Table parsing: from a file to raw columns (header detection), and from those to typed columns (type inference)."""
