add_library(GemmcPtx STATIC
  ControlFlow.cpp
  Lexer.cpp
  Module.cpp
  OperandParser.cpp
  Reader.cpp
  Scopes.cpp)
