# Makes a library of protoc's C++. MESSAGES and SERVICES list .proto files, without their suffix, whose
# messages and whose gRPC code it has.
function(bufsrv_proto_library name)
  cmake_parse_arguments(arg "" "" "MESSAGES;SERVICES" ${ARGN})
  add_library(${name} STATIC)
  set(folder "${CMAKE_CURRENT_SOURCE_DIR}")
  foreach(stem IN LISTS arg_MESSAGES)
    add_custom_command(OUTPUT ${stem}.pb.cc ${stem}.pb.h DEPENDS "${folder}/${stem}.proto" VERBATIM
      COMMAND protobuf::protoc -I "${folder}" --cpp_out . "${folder}/${stem}.proto")
    target_sources(${name} PRIVATE ${stem}.pb.cc)
  endforeach()
  foreach(stem IN LISTS arg_SERVICES)
    add_custom_command(OUTPUT ${stem}.grpc.pb.cc ${stem}.grpc.pb.h DEPENDS "${folder}/${stem}.proto" VERBATIM
      COMMAND protobuf::protoc -I "${folder}" --grpc_out . "${folder}/${stem}.proto"
              "--plugin=protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin>")
    target_sources(${name} PRIVATE ${stem}.grpc.pb.cc)
  endforeach()
  target_include_directories(${name} SYSTEM PUBLIC "$<BUILD_INTERFACE:${CMAKE_CURRENT_BINARY_DIR}>")
endfunction()

bufsrv_proto_library(bufsrv_proto MESSAGES bufsrv/v1/bufsrv bufsrv/v1/session)
target_link_libraries(bufsrv_proto PUBLIC protobuf::libprotobuf)
# The rest is for the program alone: the library does not link gRPC.
bufsrv_proto_library(bufsrv_grpc_proto MESSAGES grpc/health/v1/health SERVICES bufsrv/v1/bufsrv)
target_link_libraries(bufsrv_grpc_proto PUBLIC bufsrv_proto gRPC::grpc++)
bufsrv_proto_library(bufsrv_keeper_proto MESSAGES keeper/keeper)
target_link_libraries(bufsrv_keeper_proto PUBLIC bufsrv_proto)
