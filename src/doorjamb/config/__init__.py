"""Recipe schemas and recipe loading."""
