// Puts a compiled GPU module into the library, as the array `symbol`.
#pragma once

// clang-format off
#define WF_EMBED(symbol, path)          \
  asm(".pushsection .rodata\n"          \
      ".balign 4096\n"                  \
      ".hidden " #symbol "\n"           \
      ".globl " #symbol "\n"            \
      #symbol ":\n"                     \
      ".incbin \"" path "\"\n"          \
      ".popsection\n");                 \
  extern "C" const unsigned char symbol[];  // NOLINT(bugprone-macro-parentheses)
// clang-format on
