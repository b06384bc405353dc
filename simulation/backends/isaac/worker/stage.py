# mypy: disable-error-code="import-not-found"
"""Write a layout's bodies, joints and colliders as USD files.

Body 3 is the prim `b3`, its joint `j3`, and geom 5 `g5`. Masses, gains and materials are
placeholders, since each slot gets its own.
"""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeAlias

from pxr import Gf, Sdf, Usd, UsdGeom, UsdPhysics

Part: TypeAlias = dict[str, Any]
_ORIGIN = (0, 0, 0, 1, 0, 0, 0)


def write_ground(path: Path, geoms: Sequence[Part]) -> str:
    stage = _new_stage()
    for geom in geoms:
        _add_collider(stage, "/Asset", geom)
    stage.Export(str(path))
    return str(path)


def write_tree(path: Path, bodies: Sequence[Part]) -> str:
    """Parents come before their children. A root that is not free hangs from a fixed base."""
    stage = _new_stage()
    floating = bodies[0]["joint"] == "free"
    if not floating:
        base = _add_link(stage, "/Asset/b0", _ORIGIN)
        UsdPhysics.FixedJoint.Define(stage, "/Asset/anchor").CreateBody1Rel().AddTarget(base)
    if not floating or len(bodies) > 1:
        UsdPhysics.ArticulationRootAPI.Apply(stage.GetDefaultPrim())
    for body in bodies:
        link = _add_link(stage, f"/Asset/b{body['id']}", body["pose"])
        for geom in body["geoms"]:
            _add_collider(stage, link, geom)
        if body["joint"] != "free":
            _add_joint(stage, body)
    stage.Export(str(path))
    return str(path)


def _new_stage() -> Any:
    stage = Usd.Stage.CreateInMemory()
    UsdGeom.SetStageUpAxis(stage, "Z")
    UsdGeom.SetStageMetersPerUnit(stage, 1)
    stage.SetDefaultPrim(UsdGeom.Xform.Define(stage, "/Asset").GetPrim())
    return stage


def _place(shape: Any, pose: Sequence[float]) -> None:
    shape.AddTranslateOp().Set(Gf.Vec3d(*pose[:3]))
    shape.AddOrientOp().Set(Gf.Quatf(*pose[3:]))


def _add_link(stage: Any, path: str, pose: Sequence[float]) -> str:
    _place(link := UsdGeom.Xform.Define(stage, path), pose)
    UsdPhysics.RigidBodyAPI.Apply(link.GetPrim())
    mass = UsdPhysics.MassAPI.Apply(link.GetPrim())
    mass.CreateMassAttr(1.0)
    mass.CreateCenterOfMassAttr(Gf.Vec3f(0))
    # Off its axes, so that the solver takes no shortcut that a slot's own inertia would break.
    mass.CreateDiagonalInertiaAttr(Gf.Vec3f(0.02, 0.025, 0.03))
    mass.CreatePrincipalAxesAttr(Gf.Quatf(0.9, 0.3, 0.3, 0.1))
    return path


def _add_joint(stage: Any, body: Part) -> None:
    """Its axis is the x of its frame."""
    kind, drive, unit = {
        "hinge": (UsdPhysics.RevoluteJoint, "angular", math.degrees(1)),
        "slide": (UsdPhysics.PrismaticJoint, "linear", 1.0),
        "fixed": (UsdPhysics.FixedJoint, None, 1.0),
    }[body["joint"]]
    joint = kind.Define(stage, f"/Asset/j{body['id']}")
    joint.CreateBody0Rel().AddTarget(f"/Asset/b{body['parent']}")
    joint.CreateBody1Rel().AddTarget(f"/Asset/b{body['id']}")
    joint.CreateLocalPos0Attr(Gf.Vec3f(*body["in_parent"][:3]))
    joint.CreateLocalRot0Attr(Gf.Quatf(*body["in_parent"][3:]))
    joint.CreateLocalPos1Attr(Gf.Vec3f(*body["in_child"][:3]))
    joint.CreateLocalRot1Attr(Gf.Quatf(*body["in_child"][3:]))
    if body["limited"]:
        joint.CreateLowerLimitAttr(-unit)
        joint.CreateUpperLimitAttr(unit)
    if body["actuator"] is not None:
        UsdPhysics.DriveAPI.Apply(joint.GetPrim(), drive).CreateStiffnessAttr(1.0)


def _add_collider(stage: Any, parent: str, geom: Part) -> None:
    kind, size, path = geom["kind"], geom["size"], f"{parent}/g{geom['id']}"
    if kind == "hfield":
        # As a mesh, terrain would collide as its convex hull. This tag makes it a height field.
        shape = _mesh(stage, path, [(-1, -1, 0), (1, -1, 0), (1, 1, 1), (-1, 1, 1)], _SQUARE)
        tag = shape.GetPrim().CreateAttribute(
            "newton:heightfield:resolution", Sdf.ValueTypeNames.Float
        )
        tag.Set(1.0)
    elif kind == "mesh":
        shape = _mesh(stage, path, geom["vertices"], geom["faces"])
        UsdPhysics.MeshCollisionAPI.Apply(shape.GetPrim()).CreateApproximationAttr("convexHull")
    else:
        shape = getattr(UsdGeom, "Cube" if kind == "box" else kind.title()).Define(stage, path)
    if kind != "hfield":
        _place(shape, geom["pose"])
    if kind == "box":
        shape.AddScaleOp().Set(Gf.Vec3f(*size))  # a cube's sides are 2 long
    if kind in ("sphere", "capsule", "cylinder"):
        shape.CreateRadiusAttr(size[0])
    if kind in ("capsule", "cylinder"):
        shape.CreateHeightAttr(2 * size[1])
    UsdPhysics.CollisionAPI.Apply(shape.GetPrim())


_SQUARE = (0, 1, 2), (0, 2, 3)


def _mesh(
    stage: Any, path: str, vertices: Sequence[Sequence[float]], faces: Sequence[Sequence[int]]
) -> Any:
    mesh = UsdGeom.Mesh.Define(stage, path)
    mesh.CreatePointsAttr([Gf.Vec3f(*vertex) for vertex in vertices])
    mesh.CreateFaceVertexCountsAttr([3] * len(faces))
    mesh.CreateFaceVertexIndicesAttr([corner for face in faces for corner in face])
    return mesh
