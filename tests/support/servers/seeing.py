"""Helpers for reading what a server says of itself."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
from prometheus_client.parser import text_string_to_metric_families

from headrace.tenants import Tenant
from headrace.tenants.roster import Member, Roster, hash_key

CHAT = {"model": "test", "messages": [{"role": "user", "content": "My locker code is 7294."}]}


def three_teams():
    """Each one's key is its name and "-key"."""
    tenants = [Tenant("ops", is_operator=True), Tenant("chat"), Tenant("bulk", requests_per_minute=2)]
    return Roster([Member(tenant, [hash_key(f"{tenant.name}-key")]) for tenant in tenants])


def call(server, path, body=None, tenant=None, method=None, **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    if tenant:
        headers["authorization"] = f"Bearer {tenant}-key"
    method = method or ("GET" if body is None else "POST")
    return httpx.request(method, server.url + path, json=body, headers=headers, timeout=60, verify=False)


def samples(page):
    return [sample for family in text_string_to_metric_families(page) for sample in family.samples]


def total(page, name, **labels):
    return sum(each.value for each in samples(page) if each.name == name and labels.items() <= each.labels.items())


@contextmanager
def otlp_receiver():
    """Speaks OTLP over gRPC, on loopback. Gives its URL and the spans that have come, each as a dict."""
    import grpc
    from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

    spans = []

    class Receiver(trace_service_pb2_grpc.TraceServiceServicer):
        def Export(self, request, context):  # noqa: N802
            for resource in request.resource_spans:
                for span in (span for scope in resource.scope_spans for span in scope.spans):
                    pairs = [*resource.resource.attributes, *span.attributes]
                    attributes = {pair.key: getattr(pair.value, pair.value.WhichOneof("value")) for pair in pairs}
                    ids = {"trace": span.trace_id.hex(), "parent": span.parent_span_id.hex()}
                    spans.append({"name": span.name} | ids | attributes)
            return trace_service_pb2.ExportTraceServiceResponse()

    server = grpc.server(ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(Receiver(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield f"grpc://127.0.0.1:{port}", spans
    finally:
        server.stop(None).wait()
