"""The opserve server and command line. Its public interface is HTTP and the `opserve` command."""
