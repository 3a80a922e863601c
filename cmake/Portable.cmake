# Lets a binary run on systems older than the one that built it.

add_library(GemmcArc4random OBJECT ${CMAKE_CURRENT_LIST_DIR}/Arc4random.c)

# The target carries its own C++ library. libgcc stays shared, as the static one needs glibc 2.35.
function(gemmc_make_portable target)
  target_sources(${target} PRIVATE $<TARGET_OBJECTS:GemmcArc4random>)
  target_link_options(${target} PRIVATE -static-libstdc++)
endfunction()
