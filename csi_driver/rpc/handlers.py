"""From a class of CSI methods to what gRPC serves."""

from collections.abc import Callable
from typing import Any

import grpc

from csi_proto import csi_pb2 as csi

Handler = Callable[[Any, Any], Any]


def of(service: object, wrap: Callable[[Any, bool], Handler]) -> grpc.GenericRpcHandler:
    """Serve the methods that the class has. gRPC answers UNIMPLEMENTED for the others. `wrap` is given each
    method, and whether it may take long."""
    descriptor = csi.DESCRIPTOR.services_by_name[type(service).__name__.removesuffix("Service")]
    handlers = {
        method.name: grpc.unary_unary_rpc_method_handler(
            wrap(getattr(service, method.name), descriptor.name != "Identity"),
            getattr(csi, method.input_type.name).FromString,
            getattr(csi, method.output_type.name).SerializeToString,
        )
        for method in descriptor.methods
        if hasattr(service, method.name)
    }
    return grpc.method_handlers_generic_handler(descriptor.full_name, handlers)
