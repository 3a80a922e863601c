add_library(GemmcPtx STATIC
  ControlFlow.cpp
  Dominators.cpp
  Lexer.cpp
  Module.cpp
  OperandParser.cpp
  Reader.cpp
  Scopes.cpp)
