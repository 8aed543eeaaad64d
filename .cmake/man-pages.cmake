# Runs at install time: makes a man page from the --help of each command and subcommand.
find_program(HELP2MAN help2man)
if(NOT HELP2MAN)
  message(WARNING "help2man is missing, so no man pages are installed.")
  return()
endif()

file(MAKE_DIRECTORY "${pages_folder}")
function(install_man_page program subcommand)
  get_filename_component(name "${program}" NAME)
  execute_process(COMMAND "${program}" ${subcommand} --help OUTPUT_VARIABLE help
                  COMMAND_ERROR_IS_FATAL ANY)
  string(REGEX MATCH "\n\n([^\n]*)\\.\n" summary "${help}")
  string(JOIN - page ${name} ${subcommand})
  execute_process(COMMAND "${HELP2MAN}" --no-info "--name=${CMAKE_MATCH_1}" --source=deepnorm
                          "--help-option=${subcommand} --help" "${program}"
                  OUTPUT_VARIABLE text COMMAND_ERROR_IS_FATAL ANY)
  string(REPLACE ".SH NAME\n${name} " ".SH NAME\n${page} " text "${text}")
  file(WRITE "${pages_folder}/${page}.1" "${text}")
  cmake_path(ABSOLUTE_PATH man_folder BASE_DIRECTORY "${CMAKE_INSTALL_PREFIX}")
  file(INSTALL "${pages_folder}/${page}.1" DESTINATION "${man_folder}")
  set(CMAKE_INSTALL_MANIFEST_FILES "${CMAKE_INSTALL_MANIFEST_FILES}" PARENT_SCOPE)
  set(help "${help}" PARENT_SCOPE)
endfunction()

foreach(program IN LISTS programs)
  install_man_page("${program}" "")
  string(REGEX MATCH "\nSubcommands:(\n [^\n]*)*" listing "${help}")
  string(REGEX MATCHALL "\n  [a-z]+" subcommands "${listing}")
  foreach(subcommand IN LISTS subcommands)
    string(STRIP "${subcommand}" subcommand)
    install_man_page("${program}" ${subcommand})
  endforeach()
endforeach()
