# A library of the C++ that protoc makes. Each argument is a .proto's path without its suffix.
function(bufsrv_proto_library name)
  foreach(stem IN LISTS ARGN)
    list(APPEND protos "${CMAKE_CURRENT_SOURCE_DIR}/${stem}.proto")
    list(APPEND generated ${stem}.pb.cc ${stem}.pb.h ${stem}.grpc.pb.cc ${stem}.grpc.pb.h)
  endforeach()
  add_custom_command(
    OUTPUT ${generated}
    COMMAND protobuf::protoc -I "${CMAKE_CURRENT_SOURCE_DIR}" --cpp_out . --grpc_out .
            "--plugin=protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin>" ${protos}
    DEPENDS ${protos}
    VERBATIM)
  add_library(${name} STATIC ${generated})
  target_include_directories(${name} SYSTEM PUBLIC "$<BUILD_INTERFACE:${CMAKE_CURRENT_BINARY_DIR}>")
  target_link_libraries(${name} PUBLIC protobuf::libprotobuf gRPC::grpc++)
endfunction()

bufsrv_proto_library(bufsrv_proto bufsrv/v1/bufsrv bufsrv/v1/session)
# For the daemon alone: a client's program may have a copy of its own.
bufsrv_proto_library(bufsrv_health_proto grpc/health/v1/health)
bufsrv_proto_library(bufsrv_keeper_proto keeper/keeper)
target_link_libraries(bufsrv_keeper_proto PUBLIC bufsrv_proto)
