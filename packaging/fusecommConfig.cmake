# Defines the target fusecomm::fusecomm.
if(NOT TARGET fusecomm::fusecomm)
  get_filename_component(_fusecomm_prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)
  add_library(fusecomm::fusecomm SHARED IMPORTED)
  set_target_properties(fusecomm::fusecomm PROPERTIES
    IMPORTED_LOCATION "${_fusecomm_prefix}/lib/libfusecomm.so.0"
    IMPORTED_SONAME libfusecomm.so.0
    INTERFACE_INCLUDE_DIRECTORIES "${_fusecomm_prefix}/include")
  # install(IMPORTED_RUNTIME_ARTIFACTS) copies one file. The libraries that it needs follow it,
  # in a rule that comes after all the project's own.
  if(CMAKE_VERSION VERSION_GREATER_EQUAL 3.21)
    set(_fusecomm_rule "
      foreach(_fusecomm_file IN LISTS CMAKE_INSTALL_MANIFEST_FILES)
        if(_fusecomm_file MATCHES \"^(.*)/libfusecomm.so.0$\")
          file(INSTALL \"${_fusecomm_prefix}/lib/fusecomm\" DESTINATION \"\${CMAKE_MATCH_1}\" USE_SOURCE_PERMISSIONS)
        endif()
      endforeach()")
    cmake_language(EVAL CODE "cmake_language(DEFER DIRECTORY [[${CMAKE_SOURCE_DIR}]]
      CALL install CODE [==[${_fusecomm_rule}]==] ALL_COMPONENTS)")
    unset(_fusecomm_rule)
  endif()
  unset(_fusecomm_prefix)
endif()
