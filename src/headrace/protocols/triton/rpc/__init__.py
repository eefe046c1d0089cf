"""The gRPC service. Nothing else imports grpcio or protobuf."""
