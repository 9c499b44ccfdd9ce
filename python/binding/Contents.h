/// \file
/// Tells quickly whether any of many containers has changed. A large model has tens of thousands of them.
#pragma once

#include <pybind11/pybind11.h>

#include <vector>

namespace memopt::python {

/// It only compares addresses, so the caller must keep the containers and what they hold alive.
class Contents {
public:
  /// Each is a dict, a list or a set. A dict's order is that of its insertions.
  explicit Contents(const pybind11::list &given) {
    for (const pybind11::handle container : given) {
      if (PyDict_Check(container.ptr()) && PyDict_GET_SIZE(container.ptr()) == 0) {
        emptyDicts.push_back(container.ptr());
        continue;
      }
      containers.push_back(container.ptr());
      visit(container.ptr(), [this](const PyObject *item) { items.push_back(item); });
    }
  }

  bool areUnchanged() const {
    auto next = items.begin();
    bool same = true;
    for (PyObject *dict : emptyDicts)
      same &= PyDict_GET_SIZE(dict) == 0;
    for (PyObject *container : containers)
      visit(container, [&](const PyObject *item) { same = same && next != items.end() && *next++ == item; });
    return same;
  }

private:
  /// Ends with a null.
  template <class Visit> static void visit(PyObject *container, Visit each) {
    if (PyDict_Check(container)) {
      PyObject *key = nullptr, *value = nullptr;
      for (Py_ssize_t place = 0; PyDict_Next(container, &place, &key, &value) != 0;) {
        each(key);
        each(value);
      }
    } else if (PyObject_Size(container) > 0) {
      for (const pybind11::handle item : pybind11::handle(container))
        each(item.ptr());
    }
    each(nullptr);
  }

  std::vector<PyObject *> containers, emptyDicts; ///< Most of a module's dicts are for hooks.
  std::vector<const PyObject *> items;
};

} // namespace memopt::python
