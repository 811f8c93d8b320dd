// What only Python knows. fulmen/_callbacks.py registers these as operators, so that the library
// needs no link to Python, and an exception that Python raises passes through it unchanged.
#pragma once

#include <string>

namespace fulmen {

// Empty before init_process_group.
std::string default_group_name();

// Those for DTensor and FlopCounterMode, which wait until one may be in use.
void register_python_rules();

// Gives the compiler's caches this build's identity. Without the Python package nothing can, nor
// tell it which operators communicate, so then it raises.
void prepare_to_trace();

}  // namespace fulmen
