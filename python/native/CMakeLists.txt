add_library(GemmcPython MODULE Call.cpp Module.cpp Scratch.cpp)
target_link_libraries(GemmcPython PRIVATE GemmcRuntime Python::Module)
# One binary serves every CPython from 3.10.
target_compile_definitions(GemmcPython PRIVATE Py_LIMITED_API=0x030A0000 PY_SSIZE_T_CLEAN)
set_target_properties(GemmcPython PROPERTIES
  OUTPUT_NAME _native PREFIX "" SUFFIX .abi3.so CXX_VISIBILITY_PRESET hidden)
gemmc_seal_library(GemmcPython)

if(SKBUILD)
  install(TARGETS GemmcPython LIBRARY DESTINATION .)
else()
  # A checkout is imported in place.
  set_target_properties(GemmcPython PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY ${PROJECT_SOURCE_DIR}/python/gemmc)
endif()
