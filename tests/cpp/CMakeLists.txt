add_library(bufsrv_test_support STATIC support.cc)
target_link_libraries(bufsrv_test_support PUBLIC bufsrv_base GTest::gmock GTest::gtest_main)

function(bufsrv_test name)
  cmake_parse_arguments(arg "" "" "SOURCES;LIBRARIES" ${ARGN})
  add_executable(${name} ${arg_SOURCES})
  target_link_libraries(${name} PRIVATE bufsrv_test_support ${arg_LIBRARIES})
  # Tests spend their time in the libraries, and compile far sooner this way.
  target_compile_options(${name} PRIVATE -O1)
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST PROPERTIES TIMEOUT 300)
endfunction()

include(GoogleTest)
bufsrv_test(kernels_test
  SOURCES emulator.cc formats_test.cc kernels_test.cc reference.cc routes.cc
  LIBRARIES bufsrv_kernels)
bufsrv_test(store_test SOURCES store_test.cc text_test.cc LIBRARIES bufsrv_store)
bufsrv_test(client_test SOURCES client_test.cc LIBRARIES bufsrv::client)
add_dependencies(client_test bufsrv)
