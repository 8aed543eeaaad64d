include(CMakePackageConfigHelpers)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/deepnorm)

# Libraries from outside the system's folders, such as conda-forge's, must still be found.
set(bundled_rpath $ORIGIN/../lib/deepnorm)
set_target_properties(deepnorm-calc deepnorm-sim PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON
                                                            INSTALL_RPATH "${bundled_rpath}")
install(TARGETS deepnorm-calc deepnorm-sim)
# Only the tarball has this component. Debian has no static fmt, Highway or toml++ to link instead.
install(CODE "set(simulator \"$<TARGET_FILE:deepnorm-sim>\")" COMPONENT bundled EXCLUDE_FROM_ALL)
install(SCRIPT .cmake/bundle.cmake COMPONENT bundled EXCLUDE_FROM_ALL)
install(TARGETS deepnorm_constants EXPORT constants)
install(TARGETS deepnorm deepnorm_formats deepnorm_audit deepnorm_cuda deepnorm_backend
                deepnorm_model deepnorm_experiment deepnorm_settings deepnorm_calculator
                deepnorm_simulator EXPORT all)
foreach(part constants all)
  install(EXPORT ${part} NAMESPACE deepnorm:: FILE deepnorm-${part}.cmake
          DESTINATION ${package_folder})
endforeach()
configure_package_config_file(.cmake/deepnorm-config.cmake.in deepnorm-config.cmake
                              INSTALL_DESTINATION ${package_folder})
write_basic_package_version_file(deepnorm-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/deepnorm-config.cmake
              ${PROJECT_BINARY_DIR}/deepnorm-config-version.cmake DESTINATION ${package_folder})
install(DIRECTORY include/deepnorm TYPE INCLUDE)
install(DIRECTORY data/schemas data/schemes DESTINATION ${CMAKE_INSTALL_DATADIR}/deepnorm)
install(DIRECTORY docs TYPE DOC PATTERN __pycache__ EXCLUDE PATTERN .* EXCLUDE)
install(FILES README.md TYPE DOC)

if(NOT CMAKE_CROSSCOMPILING)
  install(CODE "
    set(programs \"$<TARGET_FILE:deepnorm-calc>\" \"$<TARGET_FILE:deepnorm-sim>\")
    set(pages_folder \"${PROJECT_BINARY_DIR}/man\")
    set(man_folder \"${CMAKE_INSTALL_MANDIR}/man1\")")
  install(SCRIPT .cmake/man-pages.cmake)
endif()

set(CPACK_GENERATOR TGZ)
set(CPACK_PROJECT_CONFIG_FILE ${CMAKE_CURRENT_LIST_DIR}/pack.cmake)
find_program(DPKG_SHLIBDEPS dpkg-shlibdeps)
if(DPKG_SHLIBDEPS)
  list(APPEND CPACK_GENERATOR DEB)
endif()
set(CPACK_PACKAGE_FILE_NAME deepnorm-${PROJECT_VERSION}-linux-${CMAKE_SYSTEM_PROCESSOR})
set(CPACK_PACKAGE_CONTACT "The deepnorm maintainers")
set(CPACK_PACKAGE_DESCRIPTION "Two commands and a C++ library, for anyone about to train a deep Transformer.")
set(CPACK_STRIP_FILES ON)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_SUGGESTS "libfmt-dev, libhwy-dev, libyaml-cpp-dev, libtomlplusplus-dev")
include(CPack)
