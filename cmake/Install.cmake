# `cmake --install`: the program, the C++ libraries, and find_package(bufsrv).
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_folder "${CMAKE_INSTALL_LIBDIR}/cmake/bufsrv")
set(libraries base client files kernels proto ring wire)
foreach(name IN LISTS libraries)
  set_target_properties(bufsrv_${name} PROPERTIES EXPORT_NAME ${name})
  install(TARGETS bufsrv_${name} EXPORT bufsrv)
endforeach()
set_target_properties(bufsrv_shared PROPERTIES EXPORT_NAME shared)
install(TARGETS bufsrv_shared EXPORT bufsrv-shared)
install(EXPORT bufsrv-shared NAMESPACE bufsrv:: DESTINATION "${package_folder}")
install(TARGETS bufsrv)
install(DIRECTORY common/include/ client/cpp/include/ TYPE INCLUDE)
install(DIRECTORY proto/bufsrv DESTINATION "${CMAKE_INSTALL_DATADIR}/bufsrv/proto")
install(EXPORT bufsrv NAMESPACE bufsrv:: FILE bufsrv-targets.cmake DESTINATION "${package_folder}")
write_basic_package_version_file(bufsrv-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES cmake/bufsrv-config.cmake cmake/OldCMake.cmake
  "${PROJECT_BINARY_DIR}/bufsrv-config-version.cmake"
  DESTINATION "${package_folder}")
