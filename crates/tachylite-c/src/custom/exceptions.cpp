// Rust cannot catch a C++ exception, so this is the one function that is written in C++.

#include <exception>

extern "C" void tachylite_try(void (*body)(void *), void (*handler)(void *, const char *), void *data) {
    try {
        body(data);
    } catch (const std::exception &exception) {
        handler(data, exception.what());
    } catch (...) {
        handler(data, "an exception of an unknown type");
    }
}
