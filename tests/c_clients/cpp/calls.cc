// Many calls of a model with one operator, and then many sessions of it.
//
// Usage: calls FOLDER CALLS SESSIONS

#include <chrono>

#include "common.h"

template <typename Action>
static void time(const char* title, int count, Action action) {
  action();
  auto start = std::chrono::steady_clock::now();
  for (int done = 0; done < count; done++) action();
  std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
  std::cout << "time " << taken.count() / count << ' ' << title << '\n';
}

int main(int, char** arguments) {
  folder = arguments[1];
  int calls = std::stoi(arguments[2]), sessions = std::stoi(arguments[3]);
  Ort::Env env;
  Ort::RunOptions options(nullptr);
  std::vector<float> x{1, -2, 3, -4}, y(4);
  auto input = over(x, {4}), output = over(y, {4});
  const char *input_name = "x", *output_name = "y";
  auto call = [&](Ort::Session& session) {
    Ort::Value result(nullptr);
    session.Run(options, &input_name, &input, 1, &output_name, &result, 1);
  };

  auto session = open(env, "relu");
  time("one Relu", calls, [&] { call(session); });
  time("one Relu, into the caller's memory", calls,
       [&] { session.Run(options, &input_name, &input, 1, &output_name, &output, 1); });
  time("a new session and its first run", sessions, [&] {
    auto fresh = open(env, "relu");
    call(fresh);
  });
  for (float element : y) std::cout << element << '\n';
}
