"""MXNet's operators and files. Its Python interface is `opserve.mxnet`."""
