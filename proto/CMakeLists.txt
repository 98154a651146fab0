set(generated "${CMAKE_CURRENT_BINARY_DIR}/bufsrv/v1")
set(protos "${CMAKE_CURRENT_SOURCE_DIR}/bufsrv/v1/bufsrv.proto"
           "${CMAKE_CURRENT_SOURCE_DIR}/bufsrv/v1/session.proto")
set(sources "${generated}/bufsrv.pb.cc" "${generated}/bufsrv.grpc.pb.cc"
            "${generated}/session.pb.cc")
add_custom_command(
  OUTPUT ${sources} "${generated}/bufsrv.pb.h" "${generated}/bufsrv.grpc.pb.h"
         "${generated}/session.pb.h"
  COMMAND protobuf::protoc -I "${CMAKE_CURRENT_SOURCE_DIR}" --cpp_out . --grpc_out .
          "--plugin=protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin>" ${protos}
  DEPENDS ${protos}
  VERBATIM)

add_library(bufsrv_proto STATIC ${sources})
target_include_directories(bufsrv_proto SYSTEM PUBLIC
  "$<BUILD_INTERFACE:${CMAKE_CURRENT_BINARY_DIR}>")
target_link_libraries(bufsrv_proto PUBLIC protobuf::libprotobuf gRPC::grpc++)
