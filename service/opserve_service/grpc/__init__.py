"""The third door: the Open Inference Protocol over gRPC. Only this folder needs grpcio."""
