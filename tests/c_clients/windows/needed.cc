// A library that is beside the operators' library, and in no folder that Windows searches by itself.

__declspec(dllexport) const char *excuse() { return "thrown from a library"; }
