"""The gRPC service and its messages. grpcio and protobuf are slow to import, so others import this late."""
