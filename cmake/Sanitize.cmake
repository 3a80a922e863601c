# Builds everything with Clang's AddressSanitizer and UndefinedBehaviorSanitizer, and with assertions.

# Python has to preload the sanitizers' library, and its children inherit that, so all share one copy.
execute_process(COMMAND ${CMAKE_CXX_COMPILER} -print-runtime-dir
  OUTPUT_VARIABLE sanitizer_folder OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer
                    -gline-tables-only -O1 -UNDEBUG -D_GLIBCXX_ASSERTIONS)
add_link_options(-fsanitize=address,undefined -shared-libsan LINKER:-rpath,${sanitizer_folder})
