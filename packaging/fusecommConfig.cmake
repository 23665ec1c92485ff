# Defines the target fusecomm::fusecomm.
if(NOT TARGET fusecomm::fusecomm)
  get_filename_component(_fusecomm_prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)
  add_library(fusecomm::fusecomm SHARED IMPORTED)
  set_target_properties(fusecomm::fusecomm PROPERTIES
    IMPORTED_LOCATION "${_fusecomm_prefix}/lib/libfusecomm.so.0"
    IMPORTED_SONAME libfusecomm.so.0
    INTERFACE_INCLUDE_DIRECTORIES "${_fusecomm_prefix}/include")
  unset(_fusecomm_prefix)
endif()
