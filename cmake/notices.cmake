# The modules link nanobind, which includes robin-map. Both licences ask that their notices go with a binary.
set(notices ${SKBUILD_METADATA_DIR}/licenses)

file(GLOB_RECURSE nanobind_licence ${NB_DIR}-*.dist-info/LICENSE)
if(NOT nanobind_licence)
  message(FATAL_ERROR "nanobind's LICENSE is not beside ${NB_DIR}: install nanobind with pip")
endif()
install(FILES ${nanobind_licence} DESTINATION ${notices}/nanobind)

# robin-map comes with no file for its licence, which is the first comment of its header.
file(READ ${NB_DIR}/ext/robin_map/include/tsl/robin_map.h header)
string(FIND "${header}" "#ifndef" length)
string(SUBSTRING "${header}" 0 ${length} robin_map_licence)
file(WRITE ${CMAKE_BINARY_DIR}/robin-map/LICENSE "${robin_map_licence}")
install(FILES ${CMAKE_BINARY_DIR}/robin-map/LICENSE DESTINATION ${notices}/robin-map)
