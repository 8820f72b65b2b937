"""One RPC, through the client that caikit's back end hands to caikit-nlp."""

import json
import sys

import grpc
from caikit_tgis_backend import TGISBackend
from caikit_tgis_backend.protobufs import generation_pb2
from google.protobuf.json_format import MessageToDict, ParseDict


def as_dict(message):
    return MessageToDict(
        message, preserving_proto_field_name=True, always_print_fields_with_no_presence=True
    )


address, name, fields = json.loads(sys.argv[1])
backend = TGISBackend({"connection": {"hostname": address}, "test_connections": True})
method = generation_pb2.DESCRIPTOR.services_by_name["GenerationService"].methods_by_name[name]
request = ParseDict(fields, getattr(generation_pb2, method.input_type.name)(model_id="any"))
try:
    response = getattr(backend.get_client("any"), name)(request)
    result = list(map(as_dict, response)) if method.server_streaming else as_dict(response)
except grpc.RpcError as error:
    result = {"code": error.code().name, "details": error.details()}
print(json.dumps(result))
