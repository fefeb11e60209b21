"""Functions from program to program: `vjp`, `jvp`, `mapped`, and smaller rewrites. They compose."""
