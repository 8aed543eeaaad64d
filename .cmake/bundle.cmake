# Installs the shared libraries that the commands need beyond the C and C++ runtimes, each with its
# licence where Debian has one.
file(GET_RUNTIME_DEPENDENCIES EXECUTABLES ${simulator} RESOLVED_DEPENDENCIES_VAR libraries
     PRE_EXCLUDE_REGEXES "^ld-" "^lib(c|m|dl|rt|pthread|gcc_s|stdc\\+\\+)\\.so")
set(folder ${CMAKE_INSTALL_PREFIX}/lib/deepnorm)
foreach(library ${libraries})
  file(INSTALL ${library} DESTINATION ${folder} FOLLOW_SYMLINK_CHAIN)
  get_filename_component(name ${library} NAME_WE)
  file(GLOB licences /usr/share/doc/${name}[0-9]*/copyright)
  foreach(licence ${licences})
    file(INSTALL ${licence} DESTINATION ${folder} RENAME ${name}.copyright)
  endforeach()
endforeach()
