# GCC 12 drops the stores that shape llama.cpp's AMX tiles, and the program then crashes. Only that file is changed.
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND PROJECT_NAME STREQUAL "ggml")
  cmake_language(DEFER CALL set_source_files_properties src/ggml-cpu/amx/mmq.cpp DIRECTORY src
                 PROPERTIES COMPILE_OPTIONS "-fno-tree-dse;-fno-dse;-w")
endif()
